from tests.contracts.planning import offline

__all__ = ["offline"]
