"""A MkDocs hook that adds the README, the changelog and the other pages that lie outside `docs/` to the site.

Links are written as paths in the repository, so that they work there too. This hook points them at the site's pages.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"

# For each file outside `docs/`, where its page would be if it were inside.
PAGE_OF = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": DOCS / "changelog.md",
    ROOT / "CONTRIBUTING.md": DOCS / "contributing.md",
    ROOT / "LICENSE": DOCS / "license.md",
    **{example: DOCS / "examples" / f"{example.stem}.md" for example in (ROOT / "examples").glob("*.py")},
}
SOURCE_OF = {page: source for source, page in PAGE_OF.items()}
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")  # The path in `[text](path#anchor)`.


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in PAGE_OF.items():
        text = source.read_text(encoding="utf-8")
        if source.suffix != ".md":
            language = "python" if source.suffix == ".py" else "text"
            text = f"# {source.relative_to(ROOT).as_posix()}\n\n```{language}\n{text}```\n"
        files.append(File.generated(config, page.relative_to(DOCS).as_posix(), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    location = DOCS / page.file.src_uri
    source = SOURCE_OF.get(location, location)

    def on_the_site(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(PAGE_OF.get(target, target), location.parent)

    return RELATIVE_LINK.sub(on_the_site, markdown) if source.suffix == ".md" else markdown
