site_name: "GPL: Generative Plan Latents"
site_dir: outputs/site
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would load a script from another host.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters, tasks]
          options:
            docstring_style: google
            docstring_options: {warn_unknown_params: true, warn_missing_types: false}
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start here: [tutorial.md, glossary.md, limits.md]
  - Training: [datasets.md, plans.md, fit.md, keypoints.md, encoders.md, check.md, data-loop.md]
  - Inference: [agent.md, requests.md, outcomes.md, replanning.md, denoising.md, gpu.md]
  - Deployment: [deploy.md, lerobot.md]
  - Environments: [tasks.md, simulators.md, libero.md, simpler.md, robocasa.md]
  - Reference: [api.md, extending.md, when-to-plan.md, formats.md]
  - Measurements: [results.md, performance.md]
