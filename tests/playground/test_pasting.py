"""What the playground makes of pasted text."""

import pytest
from playwright.sync_api import expect

from playground.controls import paste, shows

pytestmark = pytest.mark.external


PASTED = {
    "1\n2.5\n-3\n": [1, 2.5, -3],
    "1\t2.5\t−3\n": [1, 2.5, -3],
    "1\t2\n3\t4\n": [[1, 2], [3, 4]],
    "1,2,3\n4,5,6": [[1, 2, 3], [4, 5, 6]],
    "1, 2,\n3, 4,": [1, 2, 3, 4],
    "price\n$1,250.50\n$980.00\n": [1250.5, 980],
    "1,250.50\t1,300.00": [1250.5, 1300],
    "1.250,5\t0,25": [1250.5, 0.25],
    "1\u202f250,5;2 000": [1250.5, 2000],
    "0,5\n1\n": [0.5, 1],
    "12%\n7.5%": [0.12, 0.075],
    "TRUE\nFALSE": [True, False],
    "7": 7,
    "[1,2,3]": [1, 2, 3],
    "(1, 2)": [1, 2],
    "[1. 2. 3.]": [1, 2, 3],
    "[[ 1.e-03 -inf]\n [ nan  4.]]": [[0.001, "-Infinity"], [None, 4]],
    "array([[1., 2.],\n       [3., 4.]], dtype=float32)": [[1, 2], [3, 4]],
    "x = np.array([1, np.inf, float('-inf')])": [1, "Infinity", "-Infinity"],
    "[np.float64(1.5), np.float64(2.0)]": [1.5, 2],
    "tensor([0.5000, 2.0000], device='cuda:0', grad_fn=<MulBackward0>)": [0.5, 2],
    "Parameter containing:\ntensor([[1.]], requires_grad=True)": [[1]],
    "tensor(3.)": 3,
    "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([1., 2.], dtype=float32)>": [1, 2],
}
REFUSED = {
    "1,250.50": "several ways",
    "0,5\n1,5": "several ways",
    "1,2, 3": "several ways",
    "[1,250.50, 1,300.00]": "every comma",
    "[1,5 2,5]": "every comma",
    "1,5\t2.5": "commas and points",
    "1\t\t3": "row 1, column 2 is empty",
    "\t2\n3\t4": "row 1, column 1 is empty",
    "1\n\n3": "row 2, column 1 is empty",
    "[1, , 3]": "missing",
    "1\t2\n3": "row 1 has 2 and row 2 has 1",
    "1,2,3\n4,5": "row 1 has 3 and row 2 has 2",
    "(5.00)": "not a number",
    "1\n#DIV/0!": "not a number",
    "array([0, 1, ..., 998, 999])": "left out",
    "[1, 2)": "brackets",
    "[1]]": "brackets",
}


def test_text_is_read_as_it_was_meant_or_refused(visit):
    read = visit().evaluate(
        """async (texts) => {
          const { readTensor, Unreadable } = await import("./static/pasted.js");
          return texts.map((text) => {
            try { return readTensor(text).value; }
            catch (error) { return error instanceof Unreadable && error.message; }
          });
        }""",
        [*PASTED, *REFUSED],
    )
    read = dict(zip([*PASTED, *REFUSED], read, strict=True))
    assert {text: read[text] for text in PASTED} == PASTED
    assert {text: read[text] for text, why in REFUSED.items() if why not in str(read[text])} == {}


def test_a_paste_shows_its_shape_and_a_doubt_is_a_question(visit):
    page = visit("/?loss=mae")
    paste(page, "prediction", "1\t2\r\n3\t4\r\n")
    paste(page, "target", "tensor([[0., 0.],\n        [0., 0.]])")
    shows(page, 2.5)
    expect(page.locator("#shape-prediction")).to_have_text("shape (2, 2)")
    paste(page, "prediction", "1,250.50")
    paste(page, "target", "1,300.00")
    expect(page.locator("#value")).to_have_text("No result")
    assert page.locator("#copy").is_disabled()
    assert "curl" not in page.inner_text("#code")
    page.get_by_role("button", name="1250.5", exact=True).click()
    page.get_by_role("button", name="1300", exact=True).click()
    shows(page, 49.5)
