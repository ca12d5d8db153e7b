"""Which functions are running now. Some libraries give our code no other sign of what they are doing."""

import traceback


def within(package: str) -> list[str]:
    """The qualified names of `package`'s functions on this thread's stack, innermost first."""
    return [
        frame.f_code.co_qualname
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").startswith(f"{package}.")
    ]
