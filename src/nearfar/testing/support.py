"""The docs' support table. `python -m nearfar.testing.support` prints it."""

from nearfar.engines.choice import NAMES
from nearfar.testing import OPERATORS
from nearfar.testing.dtypes import FLOATS, INTEGERS
from nearfar.testing.records import TRANSFORMS, Operator

_FRAMEWORKS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX"}


def _types(operator: Operator, engine: str) -> str:
    dtypes = set(operator.dtypes(engine))
    groups = [name for name, group in (("floats", FLOATS), ("integers", INTEGERS)) if dtypes >= set(group)]
    return ", ".join(groups + ["complex"] * operator.takes_complex)


def _row(operator: Operator) -> list[str]:
    return [
        f"`{operator.name}`" + (f", `{operator.gradient_name}`" if operator.gradient_name else ""),
        ", ".join(_FRAMEWORKS[name] for name in operator.frameworks),
        *(_types(operator, engine) for engine in NAMES),
        "all" if operator.transforms == TRANSFORMS else ", ".join(operator.transforms),
    ]


def support_table() -> str:
    header = ["Operator", "Arrays", *(f"`{engine}` engine" for engine in NAMES), "Transforms"]
    rows = [header, ["---"] * len(header), *map(_row, OPERATORS.values())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(support_table())
