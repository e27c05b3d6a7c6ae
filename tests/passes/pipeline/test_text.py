import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture import passes

TEXT = 'simplify,gradient{of=loss wrt=[head.*,"a b"]},share-initializers,assign-streams{max_streams=2}'


def test_prints_and_parses():
    pipeline = passes.Pipeline(
        [
            passes.Simplify(),
            passes.Gradient(of="loss", wrt=["head.*", "a b"]),
            passes.ShareInitializers(),
            passes.AssignStreams(max_streams=2),
        ]
    )
    assert str(pipeline) == TEXT
    assert passes.Pipeline.parse(TEXT).passes == pipeline.passes


@settings(max_examples=200)
@given(st.text(), st.lists(st.text(), min_size=1))
def test_any_name_survives_the_text(of, wrt):
    pipeline = passes.Pipeline([passes.Gradient(of=of, wrt=wrt)])
    assert passes.Pipeline(str(pipeline)).passes == pipeline.passes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("simplfy", "Did you mean 'simplify'"),
        ("gradient{off=y}", "no option 'off'; it takes of, wrt"),
        ("gradient{of=y", "column 14: expected an option name or '}', found the end"),
        ("gradient{of=y of=z}", "given twice"),
        ("assign-streams{max_streams=many}", "expected int, found 'many'"),
        ("simplify simplify", "column 10: expected ','"),
        ("no_such_module:f", "cannot import"),
    ],
)
def test_bad_text_names_the_cause(text, message):
    with pytest.raises(suture.SutureError, match=message):
        passes.Pipeline(text)


@settings(max_examples=1000)
@given(st.integers(0, len(TEXT)), st.integers(0, 6), st.text('{}[],="\\ a1-.\n\0é', max_size=4))
def test_mutated_text_is_a_pipeline_or_a_clear_error(position, removed, inserted):
    with contextlib.suppress(suture.SutureError):
        pipeline = passes.Pipeline(TEXT[:position] + inserted + TEXT[position + removed :])
        assert passes.Pipeline(str(pipeline)) == pipeline
