import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from suture import passes
from tests.support import normal, parse

NAME = "<script>document.title='taken'</script>'\"><img src=x>"
PIPELINE = "simplify,gradient{of=y},share-initializers,layout-external-data,assign-streams"


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self.titles = set(), "", []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.titles += [value for name, value in attrs if name == "title"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page_file(tmp_path):
    proto = parse(
        "g (float[n, 32] x) => (float[n, 32] y) { dead = Neg(x)\n h = MatMul(x, w)\n y = MatMul(h, twin) }",
        w=normal(32, 32),
        twin=normal(32, 32),
    )
    proto.graph.initializer[0].name = proto.graph.node[1].input[1] = proto.graph.node[1].name = NAME
    passes.Pipeline(PIPELINE).run(proto, dump_dir=tmp_path)
    return tmp_path / "index.html"


def assert_tells_the_story(page):
    for expected in ("02-gradient", "\N{MINUS SIGN}1 Neg", "shared to save 4,096 bytes: 1", "stream 0", NAME):
        assert expected in page.text
    assert f"MatMul node {NAME!r}" in page.titles
    assert not page.tags & {"script", "img", "link", "iframe"}


def test_the_page_shows_the_passes_and_keeps_names_as_text(page_file):
    assert_tells_the_story(Page(page_file.read_text("utf-8")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_reads_it_the_same_way(page_file, tmp_path):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page_file.as_uri()]
    markup = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>Suture passes</title>" in markup
    assert_tells_the_story(Page(markup))
