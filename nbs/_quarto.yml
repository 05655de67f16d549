project:
  type: website
  resources: ["katex/**"]

format:
  html:
    theme: default
    css: styles.css
    toc: true
    html-math-method: {method: katex, url: /katex/}
    grid: {sidebar-width: 250px, body-width: 920px, margin-width: 180px}

website:
  search: true
  page-navigation: true
  navbar: {background: primary, search: true}
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Explanations
        contents: explanations/*.ipynb
      - section: Chapters
        contents:
          - auto: api/*.ipynb
          - section: Estimators, pictures and files
            contents: api/people/*.ipynb
          - section: Kernels
            contents: api/kernels/*.ipynb
          - section: Likelihoods
            contents: api/likelihoods/*.ipynb
          - section: Posteriors
            contents: api/posterior/*.ipynb
          - section: Models
            contents: api/models/*.ipynb
          - section: Guides
            contents: api/easyguide/*.ipynb
          - section: Solvers
            contents: api/solvers/*.ipynb
          - section: Compiled loops
            contents: api/native/*.ipynb

metadata-files: [nbdev.yml]
