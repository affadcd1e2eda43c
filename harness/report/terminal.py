def render_summary(run, colour):
    from harness.report.summary import headline
    return headline(run)+"\n"
