"""Build the bundled atlas pack. Run `python -m tools.atlas_pack DOWNLOAD_DIR` from the checkout."""
