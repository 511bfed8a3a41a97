"""``python -m sb3_twotimescale``."""

from sb3_twotimescale.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
