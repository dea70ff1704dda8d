"""One test, so that the cases are run once, by one worker."""

from tests.support import conformance


def test_onnx_node_cases_are_right_or_refused_and_the_page_says_so():
    verdicts = conformance.verdicts()
    assert [name for name, verdict in verdicts.items() if verdict == "wrong"] == []
    assert list(verdicts.values()).count("right") > 1200
    assert conformance.PAGE.read_text() == conformance.page(), (
        "run python -m tests.support.conformance"
    )
