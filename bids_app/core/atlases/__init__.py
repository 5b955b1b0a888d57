"""The bundled templates and atlases, and the regional measures that they define."""
