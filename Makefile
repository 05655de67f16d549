# Every target sets up what it needs. Python 3.11 or later and make are enough, except for `docs`.
PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.ready
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
RUN := $(VENV)/bin

.PHONY: demo lab test lint export docs benchmark

demo: $(READY)  # run the tutorials, and leave them as web pages
	$(RUN)/jupyter nbconvert --execute --to html --output-dir _demo nbs/tutorials/*.ipynb
	@echo "Open these in a browser:"; ls _demo/*.html

lab: $(READY)
	$(RUN)/jupyter lab nbs

test: $(READY)
	$(RUN)/pytest -n 2

lint: $(READY)
	$(RUN)/ruff check .
	$(RUN)/ruff format --check .
	$(RUN)/mypy pyrogp

export: $(READY)  # after editing a notebook
	$(RUN)/ruff format --quiet .
	$(RUN)/nbdev-clean
	$(RUN)/nbdev-export
	$(RUN)/python -m tools.readme

benchmark: $(READY)
	$(RUN)/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(RUN)/python -m benchmarks $(if $(DATA),--data $(DATA)) --save nbs/explanations/speed.json

# The site needs Quarto, which micromamba fetches unless it is installed, and KaTeX from npm.
ifeq ($(shell command -v quarto),)
QUARTO := .tools/quarto
WITH_QUARTO := micromamba run -p $(CURDIR)/$(QUARTO)
endif

docs: $(READY) $(QUARTO) nbs/katex
	rm -rf _proc _docs
	$(WITH_QUARTO) $(RUN)/nbdev-docs --n-workers 0
	$(RUN)/python -m tools.check_site _docs
	@echo "Read it with: $(PYTHON) -m http.server --bind 127.0.0.1 --directory _docs"

.tools/quarto:
	@command -v micromamba >/dev/null || { echo "Install Quarto or micromamba first."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge quarto

nbs/katex:
	mkdir -p .tools
	cd .tools && tar xzf "$$(npm pack --silent katex@0.16.22)"
	mkdir $@ && cp -r .tools/package/dist/katex.min.* .tools/package/dist/fonts $@

$(READY): settings.ini constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(RUN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
