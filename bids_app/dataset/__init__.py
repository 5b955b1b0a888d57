"""Input and output: BIDS datasets, NIfTI and DICOM images, tables, and parkscan's derivatives."""
