"""Tells FlashInfer's refusals from its failures."""

import contextlib
import dis
from collections.abc import Iterator


@contextlib.contextmanager
def passing_refusals_on() -> Iterator[None]:
    """For the steps in which FlashInfer validates a layer, its weights or its inputs. Never for a launch."""
    from flashinfer.fused_moe.layer import NoEligibleBackend

    try:
        yield
    except (NoEligibleBackend, NotImplementedError, ValueError) as error:
        if not _is_its_own(error):
            raise
        raise NotImplementedError(str(error)) from None


def _is_its_own(error: BaseException) -> bool:
    """Whether a `raise` statement of FlashInfer's made it. torch raises the same types from native code."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    is_raise = frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and str(frame.f_globals.get("__name__")).startswith("flashinfer.")
