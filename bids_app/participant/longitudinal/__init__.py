"""The change in regional volume between one participant's visits, measured from their T1w outputs."""
