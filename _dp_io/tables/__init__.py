"""Reading tables as people have them: text files, spreadsheets, Parquet, arrays and data frames."""
