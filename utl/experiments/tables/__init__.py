"""Tables and plots of finished runs, with the published results for comparison.

    results -> groups -> run frame -> long frame of values -> cells -> Table -> text

The modules that define and format a `Table` do not import pandas. Those that aggregate runs do,
so import them only where a table is built.
"""
