"""The `parkscan-demo` command, which simulates a study and analyses it."""
