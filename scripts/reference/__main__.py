from scripts.reference.pages import PAGES, regenerated

for page in PAGES:
    page.write_text(regenerated(page), encoding="utf-8")
