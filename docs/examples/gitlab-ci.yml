# Add to .gitlab-ci.yml, and set BENTO_SOURCE to bento's git URL (git+https://...) or to a wheel.
flushes:
  image: python:3.12-bookworm
  before_script:
    - apt-get update && apt-get install -y llvm # llvm-symbolizer, for source lines
    - pip install "$BENTO_SOURCE"
  script:
    - make
    - >-
      bento check --baseline pm-baseline.json --junit bento.xml --markdown bento.md
      -- ./build/workload /dev/shm/pool
  artifacts:
    when: always
    expose_as: bento summary
    paths: [bento.md]
    reports:
      junit: bento.xml
