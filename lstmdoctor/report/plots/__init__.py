"""The pictures. To add one, write a function under `@Plot(...)` or `@LayerPlot(...)` in any module here."""
