"""This package holds the options of a load and of a request, as checked, immutable values.

Each option is declared once, as a field of `LoadOptions`, `ModelParams`, `TemplateOptions` or `SamplingParams`. The
package may use `system` and `errors`. It knows no device, and doesn't import typer. `llmrun --help` imports it, so it
must stay light.
"""
