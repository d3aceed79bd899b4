"""Prints the folder that makes `import deep_ep` ours, once it is on PYTHONPATH."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).resolve().parent / "path")
