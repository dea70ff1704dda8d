// A click on a heading sorts by it: numbers from the largest, names from A. A second one reverses.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const numeric = heading.classList.contains("number");
    const before = heading.getAttribute("aria-sort");
    const rising = before ? before === "descending" : !numeric;
    const names = new Intl.Collator(undefined, { numeric: true });
    const order = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      const blank = !a.textContent - !b.textContent;
      const gap = numeric
        ? a.dataset.value - b.dataset.value
        : names.compare(a.textContent, b.textContent);
      return blank || (rising ? gap : -gap) || 0;
    };
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    body.append(...[...body.rows].sort(order));
  });
}
