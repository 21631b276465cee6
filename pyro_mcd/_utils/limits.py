"""Sizes beyond which the library refuses at once, and does not run out of memory later."""

MAX_FILE_BYTES = 10**9
MAX_COLUMNS = 20_000
MAX_CATEGORIES = 1000
MAX_CLASSES = 25_000
MAX_DRAWS = 10**6
MAX_DRAWS_BY_ROWS = 10**11
# In one array, which at eight bytes each is 4 GB.
MAX_NUMBERS = 5 * 10**8


def check_limit(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what}: {size:,} is over the limit of {limit:,}; {remedy}")


def check_work(draws: int, rows: int) -> None:
    check_limit("draws", draws, MAX_DRAWS, "a few hundred are usually enough")
    check_limit("draws × rows", draws * rows, MAX_DRAWS_BY_ROWS, "use fewer draws or rows")


def check_numbers(what: str, draws: int, each: int) -> None:
    check_limit(f"numbers in {what}", draws * each, MAX_NUMBERS, "use fewer draws or rows")
