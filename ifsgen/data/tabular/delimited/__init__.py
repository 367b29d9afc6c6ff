"""Delimited text (CSV, TSV and similar formats) as people and spreadsheets save it.

`parsing.parse_table` is the entry point. The modules, in the order in which a file passes through them:

1. `text_files`: decompression and decoding to UTF-8.
2. `separators`: detection of the separator.
3. `records`: splitting into records, each with its line number.
4. `layout`: detection of titles, the header and the first data row. `numeric_headers` handles headers such as years.
5. `parsing`: conversion of the data rows to a DataFrame. `numeric_columns` converts the columns of numbers.
"""
