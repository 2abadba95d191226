"""One self-contained HTML page about one run or several. Only `page` and `charts` import matplotlib."""
