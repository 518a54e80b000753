"""The answer of `jaxmm profile` as one web page, which has no script and loads nothing."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from jaxmm.common.units import format_bytes
from jaxmm.memory import report
from jaxmm.profiling import charts, ranking
from jaxmm.profiling.study import Study


def render_page(studies: Sequence[Study]) -> str:
    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    environment.filters["bytes"] = format_bytes
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = environment.from_string(source)
    return template.render(studies=studies, report=report, ranking=ranking, charts=charts)
