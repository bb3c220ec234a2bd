"""Linear regression.

`feed` opens the data as a `source` of blocks, `reduction` sums their rows and `forms` states the
quadratic objective. `closed_form` and `lasso` minimise it, `selection` chooses penalties, and
`fitting` joins them for the `modules`. Only the passes over the rows run on the data's device: what
remains is small, and is float64 NumPy on the host.
"""
