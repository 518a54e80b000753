"""Checks the programs that will serve against each other, before any request reaches them."""

from jaxmm.engine.self_check.verdict import NewSuspects, SelfCheck

__all__ = ["NewSuspects", "SelfCheck"]
