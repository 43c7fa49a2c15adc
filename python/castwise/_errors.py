def first_line(error: BaseException) -> str:
    """Libraries follow the cause with pages of advice."""
    return str(error).strip().partition("\n")[0]
