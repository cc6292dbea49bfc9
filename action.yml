name: lstmdoctor
description: Check trained LSTM and GRU checkpoints, with annotations and a job summary.

inputs:
  paths:
    description: Files, folders or globs, one a line. The default comes from pyproject.toml, or is the whole folder.
    default: ""
  data:
    description: Data to run each model on. Without it, only the weights are checked.
    default: ""
  model:
    description: Your model's class, as FILE:CLASS.
    default: ""
  baseline:
    description: A baseline file. Only new or worsened findings then fail.
    default: ""
  fail-on:
    description: warning, error or never.
    default: ""
  requirements:
    description: A requirements file with any packages that your model's class needs.
    default: ""
  working-directory:
    description: The folder to run in.
    default: .
  python-version:
    description: The Python to run lstmdoctor with. The job's own Python is left as it is.
    default: "3.12"

runs:
  using: composite
  # Inputs reach the scripts through env only, so the shell never reads them as code.
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - id: install
      name: Install lstmdoctor
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        REQUIREMENTS: ${{ inputs.requirements }}
        UV_TORCH_BACKEND: cpu # the default build brings several GB of CUDA libraries
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/lstmdoctor"
        bin="$RUNNER_TEMP/lstmdoctor/bin"
        if [ "$RUNNER_OS" = Windows ]; then bin="$RUNNER_TEMP/lstmdoctor/Scripts"; fi
        "$bin/pip" install --quiet uv
        VIRTUAL_ENV="$RUNNER_TEMP/lstmdoctor" "$bin/uv" pip install --quiet \
          "${GITHUB_ACTION_PATH}[keras,onnx]" ${REQUIREMENTS:+"--requirements=$REQUIREMENTS"}
        echo "command=$bin/lstmdoctor" >> "$GITHUB_OUTPUT"
    - name: Check the checkpoints
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        LSTMDOCTOR: ${{ steps.install.outputs.command }}
        PATHS: ${{ inputs.paths }}
        DATA: ${{ inputs.data }}
        MODEL: ${{ inputs.model }}
        BASELINE: ${{ inputs.baseline }}
        FAIL_ON: ${{ inputs.fail-on }}
      run: |
        paths=()
        while read -r path; do
          if [ -n "$path" ]; then paths+=("$path"); fi
        done <<< "$PATHS"
        "$LSTMDOCTOR" check --format=github ${DATA:+"--data=$DATA"} ${MODEL:+"--model=$MODEL"} \
          ${BASELINE:+"--baseline=$BASELINE"} ${FAIL_ON:+"--fail-on=$FAIL_ON"} -- "${paths[@]}"
