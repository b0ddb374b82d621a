site_name: genbound
site_description: Provable bounds on the error of a trained classifier
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [manual.css]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            show_labels: false
            show_attribute_values: false
            show_if_no_docstring: true
            docstring_section_style: list
            show_bases: false
            inherited_members: false
            filters: ["!^_", "^__call__$"]
            docstring_options: {warnings: false}
nav:
  - Start here: index.md
  - My model and held-out data:
      - holdout.md
      - evaluations.md
      - An engineer and an auditor: walkthroughs/engineer.md
      - A language model's evaluation: walkthroughs/evaluation.md
  - My model and no held-out labels:
      - no-labels.md
  - A model with a guarantee:
      - certify.md
      - backbones.md
      - training.md
      - Adding the penalty: walkthroughs/practitioner.md
  - Research:
      - analyze.md
      - A student with a ResNet: walkthroughs/student.md
      - norms.md
      - measures.md
      - studies.md
      - own-theorem.md
  - Reference:
      - codes.md
      - models.md
      - data.md
      - reports.md
      - formats.md
      - api.md
      - architecture.md
  - Results:
      - results/holdout.md
      - results/certificates.md
      - results/training.md
  - Theory:
      - theory/index.md
      - theory/holdout.md
      - theory/means.md
      - theory/gaffke.md
      - theory/metrics.md
      - theory/sequential.md
      - theory/few-labels.md
      - theory/disagreement.md
      - theory/head.md
      - theory/pac-bayes-sharpness.md
      - theory/vc.md
      - theory/pac-bayes-spectral.md
      - theory/pac-bayes-margin.md
      - theory/covering.md
      - theory/frobenius.md
      - theory/norms.md
      - theory/lipschitz.md
      - theory/robustness.md
      - theory/measures.md
      - theory/survey.md
      - Certificates:
          - theory/certificates/split.md
          - theory/certificates/holdout.md
          - theory/certificates/pac-bayes.md
          - theory/certificates/own-posterior.md
          - theory/certificates/single-draw.md
          - theory/certificates/compression.md
          - theory/certificates/pick-to-learn.md
          - theory/certificates/recursive.md
