"""`noria check`: whether Noria is right on this machine, and how fast. The GPU benchmarks use the same parts."""

# The engine sets variables that torch reads as it loads, so it comes before any module of this package.
import noria.engine  # noqa: F401
