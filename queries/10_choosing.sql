-- Whether more of a total or a metric is better.
CREATE OR REPLACE MACRO _is_gain(_name) AS
starts_with(_name, 'max:') OR NOT (
  starts_with(_name, 'min:')
  OR (NOT regexp_matches(_name, 'per_s|_s_?ec$|/s|throughput') AND regexp_matches(_name,
    '(^|_)(latency|time|duration|[mun]?s|seconds|cycles|bytes|[kmg]i?b|size|memory|mem|ram|err|error|loss|perplexity|ppl|[wc]er'
    || '|fid|mae|r?mse|energy|power|[mu]?[jw]|watts|cost|price|params|macs|flops|depth|count|nodes|consumers|in|out)($|_)')));

-- The batch, height and width of each model's first input, where its file fixes them.
CREATE OR REPLACE MACRO _fixed_dims() AS TABLE
SELECT _t.model_id, CASE WHEN len(_t.shape) <> 4 THEN MAP {'batch': _t.shape[1]}
                         WHEN _t.shape[2] <= 4 THEN MAP {'batch': _t.shape[1], 'height': _t.shape[3], 'width': _t.shape[4]}
                         ELSE MAP {'batch': _t.shape[1], 'height': _t.shape[2], 'width': _t.shape[3]} END AS fixed_dims
FROM (FROM tensors WHERE is_input) _t JOIN models _m ON _m.model_id = _t.model_id AND _t.tensor_id = _m.input_tensor_ids[1];

-- Whether a metric depends on where and at which sizes the model ran, as a time does and an accuracy does not.
CREATE OR REPLACE MACRO _is_of_a_run(_name) AS regexp_matches(_name,
  'per_s|/s|throughput|(^|_)(latency|time|duration|[mun]?s|seconds|cycles|[fqt]ps|bytes|[kmg]i?b|memory|mem|ram|energy|power|[mu]?[jw]|watts)($|_)');

-- What was measured on each model as it is now: not stale, and at its present sizes. A metric such as an accuracy, if it
-- was the same in every run, has one row and holds on any device and at any sizes.
-- @arg device: Only what was measured on this device, or on none.
-- @arg runtime: Likewise, for a runtime.
-- @arg settings: Likewise, for settings such as MAP {'threads': '4'}.
-- @columns measurements: model_id model metric device runtime settings value
-- @example FROM model_metrics()
CREATE OR REPLACE MACRO model_metrics(device := NULL, runtime := NULL, settings := NULL) AS TABLE
WITH
  _asked_run AS MATERIALIZED (FROM _run(device, runtime, settings)),
  _rows AS MATERIALIZED (
    SELECT _r.model_id, _r.model, _r.metric, _r.device AS run_device, _r.runtime AS run_runtime, _r.settings AS run_settings,
           _r.value, _r.measured_at, _r.device IS NULL OR _is_run(_r.device, _r.runtime, _r.settings, asked) AS is_asked,
           min(_r.value) OVER _same = max(_r.value) OVER _same
             AND NOT _is_of_a_run(_r.metric) AS is_constant,
           list_has_all(map_keys(_r.dims), map_keys(_m.standard_dims)) AND NOT list_contains([
             coalesce(_m.standard_dims[_size.key], fixed_dims[_size.key], _size.value) = _size.value
             FOR _size IN map_entries(_r.dims)], false) AS is_at_size
    FROM measurements _r JOIN models _m USING (model_id) LEFT JOIN _fixed_dims() USING (model_id), _asked_run
    WHERE NOT _r.is_stale WINDOW _same AS (PARTITION BY _r.model_id, _r.metric)),
  _found AS (
    SELECT DISTINCT model_id, _rows.model, metric, NULL AS run_device, NULL AS run_runtime, NULL AS run_settings, value
    FROM _rows WHERE is_constant
    UNION ALL
    SELECT model_id, _rows.model, metric, run_device, run_runtime, run_settings, arg_max(value, measured_at)
    FROM _rows WHERE NOT is_constant AND is_asked AND is_at_size GROUP BY ALL)
SELECT model_id, _found.model, metric, run_device::VARCHAR AS device, run_runtime::VARCHAR AS runtime,
       run_settings::MAP(VARCHAR, VARCHAR) AS settings, value
FROM _found ORDER BY ALL;

-- The values of a total or a metric, each as `count`, `measured` or `predicted`.
CREATE OR REPLACE MACRO _values(_name, _device, _runtime, _settings) AS TABLE
WITH
  _named AS MATERIALIZED (SELECT regexp_replace(_name, '^(min|max):', '') AS text),
  _counts AS (
    FROM (UNPIVOT (SELECT model_id, COLUMNS(lambda c: c NOT IN ('model_id', 'model', 'op_counts', 'assumptions'))::DOUBLE
                   FROM _totals) ON COLUMNS(* EXCLUDE model_id) INTO NAME total VALUE value)),
  _measured AS MATERIALIZED (
    SELECT _v.* FROM model_metrics(_device, _runtime, _settings) _v JOIN _named ON metric = text),
  _fits AS MATERIALIZED (
    SELECT _c.* FROM _calibrations(_device, _runtime, _settings) _c, _named WHERE text = 'latency_ms' AND _device IS NOT NULL),
  _wanted_models AS MATERIALIZED (FROM _predictable(NULL, true) WHERE EXISTS (FROM _fits)),
  _picked AS NOT MATERIALIZED (FROM nodes SEMI JOIN _wanted_models USING (model_id)),
  _work AS NOT MATERIALIZED (FROM _kernel_work('_picked'))
SELECT model_id, value, 'count' AS kind FROM _counts JOIN _named ON total = text
UNION ALL BY NAME
SELECT model_id, _v.device AS on_device, _v.runtime AS on_runtime, _v.settings AS on_settings, value, 'measured' AS kind
FROM _measured _v
UNION ALL BY NAME
SELECT model_id, _p.device AS on_device, _p.runtime AS on_runtime, _p.settings AS on_settings, latency_ms AS value,
       'predicted' AS kind, low_ms, high_ms, note
FROM _predicted('_wanted_models', '_work', '_fits') _p
WHERE latency_ms IS NOT NULL AND NOT EXISTS (
  FROM _measured _v WHERE _v.model_id = _p.model_id AND lower(_v.device) = lower(_p.device)
    AND lower(_v.runtime) = lower(_p.runtime) AND _v.settings = _p.settings);

-- The trade-off between two totals or metrics: each model, and whether another is as good in both and better in one.
-- A model has a row for each runtime and settings. Its latency is measured where it can be, and else predicted.
-- @arg x: A column of `model_summary`, or a metric. Less is better for a total, a time, a size, an error, a loss or
--   energy, and more for the rest. `max:params` or `min:top1` says otherwise.
-- @arg y: Another.
-- @arg device: The device that times are for. With none, nothing is predicted.
-- @arg runtime: Only this runtime.
-- @arg settings: Only these settings, such as MAP {'threads': '4'}.
-- @arg tag: Only the models with this tag.
-- @arg models: A list of names: only these models.
-- @column model: The model.
-- @columns measurements: device runtime settings
-- @column x_value: Its value of x.
-- @column x_kind: count, measured or predicted.
-- @column y_value: Its value of y.
-- @column y_kind: count, measured or predicted.
-- @column low_ms: For a predicted latency, the lower end of its 80% interval.
-- @column high_ms: The upper end.
-- @column note: How the model is unlike those that the prediction learnt from.
-- @column is_on_front: No other row beats it.
-- @example FROM pareto_front('max:params', 'latency_ms', 'rtx-4090', 'torch')
CREATE OR REPLACE MACRO pareto_front(x, y, device := NULL, runtime := NULL, settings := NULL, tag := NULL, models := NULL) AS TABLE
WITH
  _asked_axes AS MATERIALIZED (
    SELECT if(_is_gain(x), -1, 1) AS x_sign, if(_is_gain(y), -1, 1) AS y_sign, models::VARCHAR[] AS names),
  _x AS MATERIALIZED (FROM _values(x, device, runtime, settings)),
  _y AS MATERIALIZED (FROM _values(y, device, runtime, settings)),
  _points AS (
    SELECT _m.model, coalesce(_x.on_device, _y.on_device) AS run_device, coalesce(_x.on_runtime, _y.on_runtime) AS run_runtime,
           if(_x.on_device IS NULL, coalesce(_y.on_settings, _x.on_settings), _x.on_settings) AS run_settings,
           _x.value AS x_value, _x.kind AS x_kind, _y.value AS y_value, _y.kind AS y_kind,
           coalesce(_x.low_ms, _y.low_ms) AS low_ms, coalesce(_x.high_ms, _y.high_ms) AS high_ms,
           coalesce(_x.note, _y.note) AS note, x_sign * _x.value AS x_cost, y_sign * _y.value AS y_cost
    FROM _x JOIN _y USING (model_id) JOIN _chosen(NULL, tag, true) USING (model_id)
    JOIN (SELECT model_id, model FROM main.models) _m USING (model_id), _asked_axes
    WHERE (names IS NULL OR list_contains(names, _m.model))
      AND (_x.on_device IS NULL OR _y.on_device IS NULL
           OR (lower(_x.on_device), lower(_x.on_runtime)) IS NOT DISTINCT FROM (lower(_y.on_device), lower(_y.on_runtime)))
      AND (list_has_all(map_entries(_x.on_settings), map_entries(_y.on_settings))
           OR list_has_all(map_entries(_y.on_settings), map_entries(_x.on_settings))) IS NOT false)
SELECT _points.model, run_device AS device, run_runtime AS runtime, run_settings AS settings, x_value, x_kind, y_value, y_kind,
       low_ms, high_ms, note,
       coalesce(y_cost < min(y_cost) OVER (
         ORDER BY x_cost, y_cost RANGE BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW EXCLUDE GROUP), true) AS is_on_front
FROM _points ORDER BY is_on_front DESC, x_cost, y_cost, _points.model, run_runtime, run_settings;
