"""Steps that run an operator's NumPy reference: the way of any node that no candidate takes."""

from __future__ import annotations

from glassine.ir import Node
from glassine.lower.auction import Choice
from glassine.lower.builder import Builder
from glassine.lower.candidate import Offer
from glassine.runtime.calls import OperatorCall
from glassine.runtime.decision import Bid, Decision
from glassine.runtime.plan import PythonStep


def in_numpy(reason: str) -> Choice:
    """Return the choice of NumPy, for this reason if there is one."""
    decision = Decision(Bid("NumPy"), "NumPy", notes=(f"because {reason}",) if reason else ())
    return Choice(Offer(kernel=decision.kernel, emit=_emit), "numpy", decision)


def _emit(node: Node, builder: Builder) -> None:
    inputs = tuple(value and builder.claim_input(port) for port, value in enumerate(node.inputs))
    builder.finish(PythonStep, inputs=inputs, outputs=builder.claim_outputs(), function=OperatorCall.of(node))
