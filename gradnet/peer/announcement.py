"""The one line by which a peer says which run it is in."""

import logging

from gradnet.protocol.messages import Welcome

_log = logging.getLogger("gradnet.peer")


def announce(name: str, welcome: Welcome) -> None:
    """Log it as information, yet let it be seen at Python's default level, which is WARNING.

    A peer that trains alone by mistake has no other sign of that. A level that is set on one of
    gradnet's loggers holds, and so does a level above WARNING on the root logger.
    """
    chosen = _log.level or logging.getLogger("gradnet").level
    by_default = not chosen and _log.isEnabledFor(logging.WARNING)
    if not (by_default or _log.isEnabledFor(logging.INFO)):
        return
    step = welcome.latest + 1
    verb = "joined" if welcome.company else "began" if welcome.founding else "resumed"
    company = welcome.company or "no other peer so far"
    text = f"{name} {verb} run {welcome.run_id} at step {step}, with {company}"
    about = {"run_id": welcome.run_id, "step": step}
    record = _log.makeRecord(_log.name, logging.INFO, __file__, 0, text, (), None, extra=about)
    if _log.hasHandlers():
        _log.handle(record)
    elif logging.lastResort:
        logging.lastResort.handle(record)
