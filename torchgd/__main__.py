"""`python -m torchgd`."""

from torchgd.bench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
