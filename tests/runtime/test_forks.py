import multiprocessing

import pytest

import suture
from tests.runtime.training.models import batch, classifier


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_a_fork_says_what_to_do():
    session, trainer, (inputs, labels) = suture.compile(classifier()), suture.Trainer(classifier()), batch()
    expected = session.run(None, inputs)[0]
    uses = [
        lambda: session.run(None, inputs),
        lambda: session(inputs),
        lambda: trainer.step(inputs, labels),
        lambda: trainer.predict(inputs),
        lambda: session.update_initializers({}),
        lambda: session.prepare({"batch": 3}),
        lambda: trainer.parameters,
        lambda: trainer.to_model(),
        lambda: suture.compile(classifier()),
    ]
    context = multiprocessing.get_context("fork")
    said, say = context.Pipe(duplex=False)

    def work():
        for use in uses:
            with pytest.raises(suture.SutureError) as caught:
                use()
            say.send(str(caught.value))
        say.send(list(suture.load(classifier()).initializers))  # this needs no JAX

    child = context.Process(target=work, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert all("get_context('spawn')" in said.recv() for _ in uses)
    assert said.recv() == ["w1", "b1", "w2", "b2"]
    assert (session.run(None, inputs)[0] == expected).all()
