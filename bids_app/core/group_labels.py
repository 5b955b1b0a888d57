"""The labels by which a control group is recognised, in lower case."""

CONTROL_GROUP_ALIASES = (
    "control",
    "controls",
    "hc",
    "cn",
    "healthy",
    "healthy control",
    "healthy controls",
    "ctrl",
    "nc",
)
