"""The group analyses. Each directory defines its record in `analysis.py`, which `group.registry` lists."""
