"""Self-contained HTML pages: no script, and nothing fetched.

`forecast`, `run`, `benchmark` and `study` each make a `page.Page` from a template and some charts.
`kinds` tells which of them an input asks for.
"""
