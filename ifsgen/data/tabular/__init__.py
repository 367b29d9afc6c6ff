"""Tables: from a file or a DataFrame to a float64 array and the `Schema` that converts it back.

The rest of the library sees a table as an array of shape `(row_count, column_count)`, with NaN for missing values.
Read the modules in this order:

1. `schema`: `Column` and `Schema`, which encode cells as numbers and decode them. It builds on `cells` (numbers in
   text), `dates` and `rounding`.
2. `table_source`: `TableSource`, which holds a table's header, the user's column options and the notes for the user.
3. `table_files`: `read_table`, which reads a file into a DataFrame through `delimited`, `workbooks` or `parquet`.
4. `aggregate_rows`: the removal of totals and averages from a file, using the p-values of `aggregate_matching`.
5. `frames`: `build_dataset`, which converts a DataFrame to a `Dataset`. It gets the type of each column from
   `type_inference`, and excludes the columns that `identifiers` detects.

This file imports nothing, because `ifsgen.data.dataset` imports `schema`, and `frames` imports `ifsgen.data.dataset`.
"""
