document.addEventListener("click", ({ target }) => {
  const id = target.closest("[data-cell]")?.dataset.cell;
  if (id) showCell(cellsById.get(Number(id)));
  else if (target === panel) panel.close();
});

new HeatMap(document.getElementById("cells"));
new MetricChart(document.getElementById("metrics"));

// The latest run is the last column.
document.querySelector("#history .scroll")?.scrollTo({ left: Number.MAX_SAFE_INTEGER });
