"""Self-contained HTML pages. Every template is escaped, and may extend `base.html`."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mskacnn.files import write_file_atomically

if TYPE_CHECKING:
    import jinja2

_TEMPLATES = Path(__file__).with_name("templates")


@cache
def get_template_environment(directory: Path) -> jinja2.Environment:
    """Return the cached Jinja environment that searches `directory`, and then this package's templates."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([directory, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def write_page(path: Path, template: Path | str, /, **values: Any) -> None:
    """Render `template`, a name in this package or an absolute path, with `values`, and write `path` atomically."""
    template = _TEMPLATES / template
    with write_file_atomically(path) as temporary, temporary.open("w", encoding="utf-8") as page:
        page.writelines(get_template_environment(template.parent).get_template(template.name).generate(values))
