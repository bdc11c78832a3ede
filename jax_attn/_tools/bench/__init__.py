"""The benchmark: `suites` lists cases, `runner` measures them into a `report`, and `tables` and `plot` show it."""
