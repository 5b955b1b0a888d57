"""Images as arrays: grids, interpolation, filters, registration and study templates."""
