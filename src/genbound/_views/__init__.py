"""Terminal, HTML, LaTeX and figures. They read records only."""
