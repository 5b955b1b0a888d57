"""`python -m bids_app` is the `parkscan` command."""

from bids_app.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
