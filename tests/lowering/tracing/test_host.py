import numpy as np
import pytest

import suture
from suture.lowering.tracing.analysis import host_nodes
from tests.lowering.tracing.support import compare
from tests.support import normal, parse

ML = ', "ai.onnx.ml": 4'


def strings(*items):
    return np.array(items, object)


def test_numeric_work_between_strings_stays_compiled():
    model = parse(
        """g (string[n] text) => (string[n] y, float[n] doubled) {
            numbers = Cast<to = 1>(text)
            doubled = Add(numbers, numbers)
            whole = Cast<to = 7>(doubled)
            names = Gather(table, whole)
            digits = Cast<to = 8>(whole)
            y = StringConcat(names, digits)
        }""",
        table=strings("null", "één", "två", "三"),
    )
    session = compare(model, {"text": strings("0.5", "1.5")}, {"text": strings("1", "0")})
    assert session.compile_count == 1
    assert [node.op for node in host_nodes(suture.load(model))] == ["Cast", "Gather", "Cast", "StringConcat"]
    for text in (["1"], np.array(["1"]), np.array([b"1"])):
        assert session.run(["y"], {"text": text})[0].tolist() == ["två2"]
    with pytest.raises(suture.SutureError, match=r"Cast.*'soon'"):
        session({"text": ["soon"]})


def test_strings_in_control_flow_and_sequences():
    model = parse(
        """g (string[1] word, int64 times) => (string[1] y, seq(string[1]) both) {
            y = Loop(times, "", word) <body = b (int64 i, bool c, string[1] v) => (bool go, string[1] u) {
                go = Identity(c)
                u = StringConcat(v, word)
            }>
            first = SequenceConstruct(word)
            both = SequenceInsert(first, y)
        }"""
    )
    compare(model, {"word": strings("ab"), "times": 3})


def test_a_classifier_that_returns_dictionaries():
    model = parse(
        """g (map(string, float) features) => (seq(map(string, float)) scores, string[1] label) {
            x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(features)
            logits = MatMul(x, w)
            p = Softmax(logits)
            scores = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(p)
            best = ArgMax<axis = 1, keepdims = 0>(p)
            label = ai.onnx.ml.CategoryMapper<cats_int64s = [0, 1], cats_strings = ["no", "yes"]>(best)
        }""",
        imports=ML,
        w=normal(3, 2),
    )
    compare(model, {"features": {"c": 2.0, "a": 0.5}})


def test_a_numeric_model_has_no_host_nodes():
    assert host_nodes(suture.load(parse("g (float[2] x) => (y) { z = Cast<to = 7>(x) y = NonZero(z) }"))) == []
