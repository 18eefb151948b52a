"""The leaderboard: records of real runs that anyone can score again."""

from pathlib import Path


def installed_board() -> Path:
    """The records that came with cspbench: in the wheel, or in the checkout that it runs from."""
    root = Path(__file__).parents[2]
    packaged = root / "cspbench_leaderboard"
    return packaged if packaged.is_dir() else root / "leaderboard"
