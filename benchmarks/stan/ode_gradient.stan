// The problems of ode_problems.py. Each log density is a sum of squares on the log scale.
functions {
  vector lynx_hare(real t, vector y, vector p) {
    return [(p[1] - p[2] * y[2]) * y[1], (p[4] * y[1] - p[3]) * y[2]]';
  }
  vector population(real t, vector y, vector p) {
    real absorbed = p[1] * y[1];
    return [-absorbed, absorbed - p[2] * y[2] / (p[3] + y[2])]';
  }
  vector one_comp_mm(real t, vector y, vector p) {
    return [15 * p[1] * exp(-p[1] * t) - 0.5 * p[3] * y[1] / (p[2] + y[1])]';
  }
  vector robertson(real t, vector y, vector p) {
    real slow = p[1] * y[1] - p[2] * y[2] * y[3];
    real fast = p[3] * square(y[2]);
    return [-slow, slow - fast, fast]';
  }
  vector hires(real t, vector y, vector p) {
    real bound = p[5] * y[6] * y[8];
    real flux = bound - 1.81 * y[7];
    return [-p[1] * y[1] + p[2] * y[2] + p[3] * y[3] + p[6],
            p[1] * y[1] - 8.75 * y[2],
            -10.03 * y[3] + p[2] * y[4] + 0.035 * y[5],
            p[3] * y[2] + p[1] * y[3] - 1.12 * y[4],
            -1.745 * y[5] + p[2] * (y[6] + y[7]),
            -bound + p[4] * (y[4] + y[7]) + p[1] * y[5] - p[2] * y[6],
            flux, -flux]';
  }
  vector diffusion(real t, vector y, vector p) {
    int n = rows(y);
    vector[n] left = append_row(y[1], y[1:n - 1]);
    vector[n] right = append_row(y[2:n], y[n]);
    return 1000 * (left + right - 2 * y) + p .* y .* (1 - y);
  }
}
data {
  int<lower=1, upper=6> problem;
  int states;
  int count;
  int times;
  int subjects;
  vector[states] y0;
  array[times] real ts;
  array[subjects, times] vector[states] centre;
  vector[states] weight;
  real rtol;
  real atol;
}
transformed data {
  int limit = 100000;
  vector[states] atols = rep_vector(atol, states);
}
parameters {
  array[subjects] vector[count] theta;
}
model {
  for (i in 1:subjects) {
    vector[count] p = exp(theta[i]);
    array[times] vector[states] ys;
    if (problem == 1) ys = ode_rk45_tol(lynx_hare, p[5:6], 0, ts, rtol, atol, limit, p[1:4]);
    else if (problem == 2) ys = ode_rk45_tol(population, y0, 0, ts, rtol, atol, limit, p);
    else if (problem == 3) ys = ode_bdf_tol(one_comp_mm, y0, 0, ts, rtol, atol, limit, p);
    else if (problem == 4) ys = ode_bdf_tol(robertson, y0, 0, ts, rtol, atol, limit, p);
    else if (problem == 5) ys = ode_bdf_tol(hires, y0, 0, ts, rtol, atol, limit, p);
    else ys = ode_adjoint_tol_ctl(diffusion, y0, 0, ts, rtol, atols, rtol, atols, rtol, atol,
                                  limit, 250, 1, 2, 2, p);
    for (j in 1:times) {
      for (k in 1:states) {
        if (weight[k] > 0) target += -0.5 * weight[k] * square(log(ys[j, k]) - centre[i, j, k]);
      }
    }
  }
}
