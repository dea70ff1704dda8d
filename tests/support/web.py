"""Drives a WebGPU export in Chromium: its demo page, and its module."""

import numpy as np

_IDLE = "body[aria-busy=false]"
_PATIENCE_MS = 300_000
# Values cross as strings, which hold a 64-bit integer or a double exactly.
_RUN = """async ([folder, inputs, raw]) => {
  const { load } = await import(`${folder}/model.js`);
  const model = await load();
  const parse = (texts) => texts.map(raw ? BigInt : Number);
  const outputs = await model.run(new Map(inputs.map(([name, x]) => [name, parse(x)])), { raw });
  model.close();
  const text = (x) => (Object.is(x, -0) ? "-0" : String(x));
  return Object.entries(outputs).map(([name, y]) => [name, Array.from(y, text)]);
}"""


def opened(chromium, address, script=None, **options):
    """The demo page, once it has checked the bits or given up. `script` runs before it."""
    page = chromium.new_page(**options)
    page.set_default_timeout(_PATIENCE_MS)
    if script:
        page.add_init_script(script)
    page.goto(f"{address}/index.html")
    page.wait_for_selector(_IDLE)
    return page


def settled(page, action):
    """Do something that starts a job on the page, and wait for its end."""
    page.evaluate("document.body.ariaBusy = 'true'")
    action()
    page.wait_for_selector(_IDLE)


def choose(page, file):
    """Give the page a file. Returns its complaint, which is empty if it has none."""
    settled(page, lambda: page.set_input_files("#file", file))
    return page.text_content("#problem")


def assert_module_gives(page, folder, inputs, expected, raw=False):
    """`model.js` in the served `folder` must give exactly the expected arrays."""
    texts = [[name, [str(v) for v in x.ravel().tolist()]] for name, x in inputs.items()]
    found = dict(page.evaluate(_RUN, [folder, texts, raw]))
    assert found.keys() == expected.keys()
    for name, y in expected.items():
        parse = float if y.dtype.kind == "f" else int
        np.testing.assert_equal(list(map(parse, found[name])), y.ravel().tolist(), name)
