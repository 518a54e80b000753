"""Joins the replicas' metrics into one page, with vLLM's label for a replica, `engine`.

It works on the lines that prometheus_client wrote, since parsing them would hold up every stream.
"""

import re
from collections.abc import Sequence

_UP = "jaxmm_replica_up"
_SAMPLE = re.compile(r"([^{ ]+)(?:\{(.*)\})? (\S+)")  # its name, labels and value


def join_metrics(pages: Sequence[bytes | None], own_page: bytes) -> str:
    """`pages` has each replica's /metrics, or None if it is down. The front's own get no label."""
    # Prometheus needs each metric's samples together, under one heading.
    families = {_UP: [f"# HELP {_UP} Whether the replica is serving.", f"# TYPE {_UP} gauge"]}
    by_label = {f'engine="{number}"': page for number, page in enumerate(pages)}
    families[_UP] += [
        f"{_UP}{{{label}}} {float(page is not None)}" for label, page in by_label.items()
    ]
    for label, page in {**by_label, "": own_page}.items():
        for line in (page or b"").decode().split("\n"):
            if line.startswith("#"):
                lines = families.setdefault(line.split()[2], [])
                if line not in lines:
                    lines.append(line)
            elif sample := _SAMPLE.fullmatch(line):
                name, labels, value = sample.groups()
                labels = ",".join(filter(None, [label, labels]))
                lines.append(f"{name}{{{labels}}} {value}" if labels else line)
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
